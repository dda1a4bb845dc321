class UserError(Exception):
    """A fault that the user can mend. The command line shows the message and no traceback."""
