// Asks the server, or in a report looks the answer up.

const settings = JSON.parse(document.getElementById("settings").textContent);

export const logdir = settings.logdir;
export const isReport = settings.answers !== null;

/** Making one tells the page, which asks for everything again once the server answers. */
export class Unreachable extends Error {
  constructor() {
    super("The server does not answer. The page will catch up when it does.");
    dispatchEvent(new CustomEvent("unreachable", { detail: this.message }));
  }
}

/** A report holds its data, and its largest library, compressed. */
export async function unpacked(url) {
  const { body } = await fetch(url);
  return new Response(body.pipeThrough(new DecompressionStream("gzip"))).text();
}

export async function askText(question, run = "", plan = "") {
  if (isReport) {
    const answer = settings.answers[`${question}/${plan}/${run}`];
    if (!answer?.gzip) throw new Error(answer?.error ?? "The report does not hold that.");
    return unpacked(`data:application/gzip;base64,${answer.gzip}`);
  }
  let [response, text] = [null, null];
  try {
    response = await fetch(`api/${question}?${new URLSearchParams({ run, plan })}`);
    text = await response.text();
  } catch {
    throw new Unreachable();
  }
  if (response.ok) return text;
  // A tunnel or a proxy answers for a server that has gone.
  if (response.status > 501) throw new Unreachable();
  const isOurs = response.headers.get("content-type") === "application/json";
  throw new Error(isOurs ? JSON.parse(text).error : `The server's status was ${response.status}.`);
}

export async function ask(question, run, plan) {
  return JSON.parse(await askText(question, run, plan));
}
