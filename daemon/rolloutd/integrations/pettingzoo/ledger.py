"""Version 1's pickles of recorded PettingZoo environments name these two classes."""

from rolloutd.integrations.pettingzoo.tracker import AgentState, MoveTracker

Ledger, _Account = MoveTracker, AgentState
