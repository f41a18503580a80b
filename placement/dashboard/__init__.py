"""Records runs, and shows them.

    Session, FileWriter -> writer -> a run's folder -> reader -> answers -> server, report
                                                                    ^
                                            analysis, and `explain`'s findings and exports

Only the server needs the `dashboard` extra's web framework, and only the page its libraries.
"""
