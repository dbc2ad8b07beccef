from tests.rllib import truth


def test_an_import_shows_its_progress_in_a_terminal(terminal):
    shown = terminal("import", truth.SAMPLES / "jsonwriter_cartpole", "--stream", "old")
    assert shown.exit_status() == 0
    assert all(text in shown.screen for text in ("Checking", "Importing", "Imported 60 samples"))
