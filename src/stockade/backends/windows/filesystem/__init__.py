"""Applies an ACL plan to the file system, and manages the directories of open sandboxes.

sandbox_state     the entry point: the file system state of one sandbox
apply_plan        the order of the ACL changes
world_writable    deny ACEs for paths that every account may write
acl_writer        journals ACEs, then writes them; the only editor of the DACLs of the user's files
acl_propagation   updates inherited ACEs throughout a directory tree
acl_journal       the write-ahead journal of ACEs
sandbox_registry  the registrations of open sandboxes
placeholders      creates empty directories at missing protected paths
temp_directories  marks and removes placeholders, and removes private directories
interface         the `FileSystem` interface and its lock slots
ntfs              the Windows implementation of that interface
"""
