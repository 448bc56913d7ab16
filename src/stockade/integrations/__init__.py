"""The MCP server and the adapters for agent frameworks. They import only Stockade's public names.

mcp               the server behind `stockade mcp`
openai_agents, deepagents, pydantic_ai
                  one adapter per framework; each requires its extra, as `mcp` does
command_result    running a model's command, and formatting its result
file_client       file operations for the adapters
file_program      the program that performs those operations; the only module that runs in the sandbox
"""
