// Runs Graphviz away from the page, which stays responsive during a long layout.

let graphviz;

self.onmessage = async ({ data: { library, source } }) => {
  try {
    graphviz ??= import(library).then((module) => module.Graphviz.load());
    postMessage({ layout: JSON.parse((await graphviz).layout(source, "json0", "dot")) });
  } catch (error) {
    graphviz = undefined;
    postMessage({ error: error.message });
  }
};
