"""The Windows configuration that a policy requires, as plain data.

These modules make no system call, so their tests run on every platform.

acl                ACE and DACL types, inheritance and binary encoding
permissions        path rules -> ACEs and the restricted token's specification
private_directory  the subdirectories of a sandbox's private directory
account_kinds      the kinds of sandbox account
network_filters    WFP filters and firewall rules
network_gaps       the network gaps that no Windows setting closes
"""
