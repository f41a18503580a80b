// Asks the server, or in a report looks the answer up.

const settings = JSON.parse(document.getElementById("settings").textContent);

export const logdir = settings.logdir;
export const isReport = settings.answers !== null;

export async function askText(question, run = "", plan = "") {
  if (isReport) {
    const answer = settings.answers[`${question}/${plan}/${run}`];
    if (answer?.text === undefined)
      throw new Error(answer?.error ?? "The report does not hold that.");
    return answer.text;
  }
  const response = await fetch(`api/${question}?${new URLSearchParams({ run, plan })}`);
  if (response.ok) return response.text();
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error ?? `The server answered with status ${response.status}.`);
}

export async function ask(question, run, plan) {
  return JSON.parse(await askText(question, run, plan));
}
