"""Where and when each op runs: pure functions from a Computation and a Topology to a Plan.

Internal to dataflow-cl. Programs import `dataflow`.
"""
