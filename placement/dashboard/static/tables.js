// The tables of ops and of transfers.

import { breakable, card, h } from "dashboard/dom.js";
import {
  bytes,
  chip,
  chips,
  collectiveName,
  duration,
  joined,
  ofPeak,
  place,
  places,
  reasonName,
  reasonTag,
  shardingName,
  spread,
  typeOf,
} from "dashboard/format.js";
import { longest } from "dashboard/model.js";
import { href } from "dashboard/route.js";
import { opColumn, table } from "dashboard/table.js";

const size = { title: "Size", numeric: true, value: (row) => row.bytes };
size.show = (row) => (row.bytes === null ? "–" : bytes(row.bytes));

/** Until a step is timed, the prediction is what must stay in sight. */
function timeColumns(model) {
  const time = (title, field, traits) => ({
    title,
    numeric: true,
    value: (row) => row[field]?.[0],
    show: (row) => (!row[field] && row.fused ? "fused" : duration(row[field]?.[0])),
    ...traits,
  });
  const width = ({ measured }) => measured && measured[2] - measured[1];
  return [
    time("Predicted", "predicted", { spare: Boolean(model.measured) }),
    time("Measured", "measured", { spare: !model.measured }),
    {
      title: "Spread",
      numeric: true,
      spare: true,
      value: width,
      show: (row) => spread(row.measured),
    },
  ];
}

/** Draws the table again when there are new times. */
function live(root, model, options) {
  let analysis = model.analysis;
  const { routed, update } = table(root, options());
  return {
    routed,
    refreshed() {
      if (analysis !== model.analysis) update(options());
      analysis = model.analysis;
    },
  };
}

function opRow(model, op) {
  const [device, measured] = longest(model.measured?.ops.get(op.name));
  const kernels = model.kernelsOf(op.name);
  return {
    ...op,
    op: op.name,
    bytes: op.type?.bytes ?? null,
    fused: model.work.has(op.name) && !kernels.length,
    predicted: longest(model.predicted.ops.get(op.name))[1],
    measured,
    efficiency: model.efficiency(kernels.filter((item) => item.device === device)),
    instruction: kernels.map((item) => model.instruction(item)).find(Boolean),
  };
}

export function ops(root, { model }) {
  const { plan } = model;
  const columns = () => [
    {
      ...opColumn,
      value: (row) => joined([row.op, row.kind, model.purpose(row.op)], " "),
      show: (row) => [opColumn.show(row), h("small", {}, model.purpose(row.op))],
      stacks: true,
    },
    {
      title: "Device",
      value: (row) => places(plan, row.devices),
      show: (row) => chips(plan, row.devices),
      stacks: true,
    },
    {
      title: "Reason",
      value: (row) => reasonName(row.reason.kind),
      show: (row) => reasonTag(row.reason.kind),
      minor: true,
    },
    {
      title: "Tensor",
      value: (row) => `${typeOf(row.type)} ${shardingName(row)}`,
      show: (row) => [typeOf(row.type), h("small", {}, shardingName(row))],
      minor: true,
      stacks: true,
    },
    {
      title: "Multiplies in",
      value: (row) => joined([row.precision, row.instruction, row.instruction && "matrix"]),
      show: (row) => [row.precision, row.instruction && h("small", {}, row.instruction)],
      minor: true,
      stacks: true,
    },
    { ...size, minor: true },
    ...timeColumns(model),
    {
      title: "Of peak",
      numeric: true,
      spare: true,
      value: (row) => row.efficiency?.share,
      show: (row) => ofPeak(row.efficiency),
    },
  ];
  return live(root, model, () => ({
    columns: columns(),
    rows: plan.ops.map((op) => opRow(model, op)),
    noun: "op",
    sortBy: model.measured ? "-Measured" : "-Predicted",
  }));
}

function buckets(model) {
  const { plan } = model;
  const member = ({ op, bytes: moved }) =>
    h(
      "tr",
      {},
      h(
        "td",
        { class: "name stacks" },
        h("a", { href: href({ op }) }, breakable(op)),
        h("small", {}, model.purpose(op)),
      ),
      h("td", { class: "number" }, bytes(moved)),
    );
  return (plan.collectives ?? []).map(({ kind, members, summed_on: adders }, collective) => {
    if (members.length < 2) return null;
    const total = members.reduce((sum, each) => sum + each.bytes, 0);
    const about = `${bytes(total)}, ${collectiveName(kind)}, added on ${places(plan, adders)}`;
    const body = h("tbody");
    // Links are made as it opens, since they hold the address of that moment.
    const ontoggle = () => body.replaceChildren(...members.map(member));
    return h(
      "details",
      { class: "bucket", ontoggle },
      h("summary", {}, `${model.cargo({ collective })}: ${about}`),
      h("table", {}, body),
    );
  });
}

export function transfers(root, { model }) {
  const { plan, analysis } = model;
  const rows = () =>
    plan.transfers
      .map((transfer, index) => ({
        ...transfer,
        op: model.bucket(transfer) ? null : transfer.op,
        cargo: model.cargo(transfer),
        key: index,
        predicted: model.predicted.transfers[index],
        measured: model.measured?.transfers[index],
      }))
      .filter((row) => row.cargo);
  const end = (title, field) => ({
    title,
    value: (row) => place(plan, row[field]),
    show: (row) => chip(plan, row[field]),
  });
  const members = (row) =>
    model.bucket(row)?.members.flatMap(({ op }) => [op, model.purpose(op)]) ?? [];
  const about = (row) => joined([model.purpose(row.op), model.microbatch(row)]);
  const columns = () => [
    {
      ...opColumn,
      title: "Tensor",
      value: (row) => joined([row.cargo, about(row), ...members(row)]),
      show: (row) => [row.op ? opColumn.show(row) : row.cargo, h("small", {}, about(row))],
      stacks: true,
    },
    {
      title: "Kind",
      value: (row) => collectiveName(plan.collectives?.[row.collective]?.kind ?? row.kind),
      spare: true,
    },
    end("From", "source"),
    end("To", "destination"),
    { title: "Shape", value: (row) => typeOf(row.type), minor: true },
    size,
    ...timeColumns(model).map((x, at) => ({ ...x, spare: true, minor: at === 2 })),
  ];
  const sentences = analysis.collectives.map((text) => h("p", {}, text));
  if (sentences.length)
    root.append(card("Collectives", h("div", { id: "collectives" }, sentences, buckets(model))));
  return live(root, model, () => ({
    columns: columns(),
    rows: rows(),
    noun: "transfer",
    sortBy: "-Size",
  }));
}
