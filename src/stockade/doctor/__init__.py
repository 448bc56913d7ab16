"""The enforcement checks of `stockade doctor`.

checks         the fixtures, the check table and the evaluation, which run in the client
probe_program  the program that attempts each operation inside the sandbox
"""
