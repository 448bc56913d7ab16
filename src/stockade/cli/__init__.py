"""The `stockade` program. All of it runs in the client.

main                entry point; imports a subcommand's module by name
run, explain, doctor, setup, uninstall, mcp
                    one module per subcommand, each with `SUBCOMMAND` and `main`
argument_parser     option tables, their parser, and the policy that the options describe
help                the text of `--help`
output              error messages and colors
signals             signal forwarding for `run`
report              the `--report` file and the denial summary of `run`
report_directory    symlink-safe writing of that file
"""
