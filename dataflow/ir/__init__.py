"""The intermediate representation: its nodes, how they are rewritten, and what they compute."""
