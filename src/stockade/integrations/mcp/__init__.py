"""The MCP server behind `stockade mcp`.

server                 start-up, signal handling and shutdown
tools                  the tools that the model calls
background_commands    the commands that the `start` tool leaves running
approval               elicitation of the user's approval for a rerun
replies                the server's instructions and the tools' results
"""
