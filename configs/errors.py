class UserError(Exception):
    """An error that the user can put right. The command line shows the message and no traceback."""
