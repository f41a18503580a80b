"""A plan for people and tools: its reasons, its JSON, findings, exports, a notebook's view."""
