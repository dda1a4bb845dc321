class UserError(Exception):
    """An error that the user can put right. The command line shows the message and no traceback."""


class Outage(UserError):
    """Something that a run needs is out of reach for now. A job that ends in it is worth starting again."""
