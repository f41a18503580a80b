"""Running a Plan: kernels, backends, transports, actors and the Session.

Internal to dataflow-cl. Programs import `dataflow`.
"""
