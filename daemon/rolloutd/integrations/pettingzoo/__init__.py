"""The recorders for PettingZoo's parallel and turn-based APIs."""
