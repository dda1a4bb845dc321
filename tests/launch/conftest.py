from unittest import mock

import pytest

from longcarry.launch.cli import main


@pytest.fixture
def verdict(config_file, capsys):
    """What `longcarry check` says of a run folder, without its audit, which is slow."""

    def of(run_dir, *keys, config=config_file):
        try:
            with mock.patch("longcarry.launch.checking.audit", return_value={}):
                main(["check", str(config), f"run_dir={run_dir}", *keys])
        except SystemExit as refusal:
            return refusal.code
        return capsys.readouterr().out.partition("verdict: ")[2]

    return of
