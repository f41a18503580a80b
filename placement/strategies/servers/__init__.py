"""Parameter servers: some devices hold the variables and update them, and the others compute.

    servers   variables, or just the rows looked up --.            .--> sum, optimiser, commit
    workers                                           '--> gradients'

`roles` decides which side computes each node, and `steps` shards the run to suit. `arrivals` lets
the servers go on with the first workers' results, and `asynchronous` overlaps the workers' steps.
"""
