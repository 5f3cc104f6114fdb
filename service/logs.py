"""The log of a server and its worker: standard error, and a file in the home folder."""

import logging
import logging.handlers
import re

from kernelloop.settings import home_folder

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Plain(logging.Formatter):
    """Names and messages come from users, and must not drive the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return _UNPRINTABLE.sub("?", super().format(record))


def start_logging(name: str) -> None:
    file = logging.handlers.RotatingFileHandler(home_folder() / f"{name}.log", maxBytes=20 * 2**20, backupCount=3)
    handlers = [logging.StreamHandler(), file]
    for handler in handlers:
        handler.setFormatter(_Plain(f"%(asctime)s %(levelname)s {name} %(message)s"))
    # Other libraries stay at WARNING: at INFO they log whole URLs, and some of ours hold a token.
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    logging.getLogger("kernelloop").setLevel(logging.INFO)
    logging.raiseExceptions = False  # A full disk must not fill the terminal with tracebacks.
