// The tables of ops and of transfers.

import {
  bytes,
  chip,
  duration,
  place,
  places,
  reasonName,
  reasonTag,
  typeOf,
} from "dashboard/format.js";
import { opColumn, table } from "dashboard/table.js";

const numeric = (title, field, format) => ({
  title,
  numeric: true,
  value: (row) => row[field],
  show: (row) => (row[field] !== null ? format(row[field]) : row.fused ? "fused" : "–"),
});

export function ops(root, { model }) {
  const { plan, analysis } = model;
  const rows = plan.ops.map((op) => ({
    ...op,
    op: op.name,
    bytes: op.type?.bytes ?? null,
    fused: model.work.has(op.name) && model.seconds([op.name], analysis.predicted) === null,
    predicted: model.seconds([op.name], analysis.predicted),
    measured: model.seconds([op.name], analysis.measured),
  }));
  const columns = [
    opColumn,
    { title: "Kind", value: (row) => row.kind, minor: true },
    {
      title: "Device",
      value: (row) => places(plan, row.devices),
      show: (row) => row.devices.map((device) => chip(plan, device)),
    },
    {
      title: "Reason",
      value: (row) => reasonName(row.reason.kind),
      show: (row) => reasonTag(row.reason.kind),
    },
    { title: "Shape", value: (row) => typeOf(row.type), minor: true },
    numeric("Size", "bytes", bytes),
    numeric("Predicted", "predicted", duration),
    numeric("Measured", "measured", duration),
  ];
  return table(root, {
    columns,
    rows,
    noun: "op",
    sortBy: columns.at(analysis.measured ? -1 : -2),
  });
}

export function transfers(root, { model }) {
  const { plan, analysis } = model;
  const length = (trace, index) =>
    trace ? trace.transfers[index][1] - trace.transfers[index][0] : null;
  const rows = plan.transfers
    .map((transfer, index) => ({
      ...transfer,
      key: index,
      predicted: length(analysis.predicted, index),
      measured: length(analysis.measured, index),
    }))
    .filter((row) => row.op);
  const end = (title, field) => ({
    title,
    value: (row) => place(plan, row[field]),
    show: (row) => chip(plan, row[field]),
  });
  const size = numeric("Size", "bytes", bytes);
  const columns = [
    opColumn,
    { title: "Kind", value: (row) => row.kind, minor: true },
    end("From", "source"),
    end("To", "destination"),
    { title: "Shape", value: (row) => typeOf(row.type), minor: true },
    size,
    numeric("Predicted", "predicted", duration),
    numeric("Measured", "measured", duration),
  ];
  return table(root, { columns, rows, noun: "transfer", sortBy: size });
}
