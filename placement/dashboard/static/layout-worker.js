// Runs Graphviz away from the page, which stays responsive during a long layout.

let graphviz;

self.onmessage = async ({ data: { library, source } }) => {
  graphviz ??= import(library).then((module) => module.Graphviz.load()).catch(() => null);
  const loaded = await graphviz;
  try {
    postMessage({ layout: loaded && JSON.parse(loaded.layout(source, "json0", "dot")) });
  } catch (error) {
    postMessage({ error: error.message });
  }
};
