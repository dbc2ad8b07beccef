"""Who an agent is in the data: its name, its module and its lane."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rolloutd import names
from rolloutd.client.writer import Writer
from rolloutd.columns.module_ids import of_agent as default_module  # version 1's pickles look for this name here
from rolloutd.columns.spaces import describe
from rolloutd.errors import UsageError
from rolloutd.names import shorten

_ROLES = ("observation_space", "action_space")


class Member(NamedTuple):
    agent_id: str
    module_id: str
    lane: int


class Roster:
    """An agent keeps the module that it is first given. Spaces in `options` win over the environment's."""

    def __init__(self, env: Any, options: Mapping[str, Any]) -> None:
        module_of = options.get("module_of")
        if not (module_of is None or isinstance(module_of, Mapping) or callable(module_of)):
            raise UsageError(f"module_of is a mapping or a function from agent to module id; got {shorten(module_of)}")
        self._env = env
        self._module_of = default_module if module_of is None else module_of
        self._given_spaces = {role: options[role] for role in _ROLES if options.get(role) is not None}
        self._members: dict[Any, Member] = {}
        self._agents_by_id: dict[str, Any] = {}
        # By module: the agent that it has its spaces from, and those spaces.
        self._spaces: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.possible_agents = list(getattr(env, "possible_agents", ()))
        for agent in self.possible_agents:
            self._add(agent)

    def __contains__(self, agent: Any) -> bool:
        return agent in self._members

    def admit(self, agent: Any, writer: Writer) -> Member:
        """Make sure that the agent has a module, and that the module's spaces are the agent's."""
        member = self._members.get(agent) or self._add(agent)
        given = self._given_spaces
        spaces = {role: given[role] if role in given else getattr(self._env, role)(agent) for role in _ROLES}
        if member.module_id not in self._spaces:
            writer.set_spaces(member.module_id, **spaces)
            self._spaces[member.module_id] = agent, spaces
        first, stored = self._spaces[member.module_id]
        for role, space in spaces.items():
            # `==` on spaces overlooks key order and small differences in bounds.
            if space is not stored[role] and describe(space) != describe(stored[role]):
                raise UsageError(
                    f"module {member.module_id!r} has the {role} {shorten(stored[role])} from agent {shorten(first)}, "
                    f"and agent {shorten(agent)} now has {shorten(space)}; a module has one pair of spaces, so "
                    + ("record to another stream" if agent == first else "give them two modules with module_of")
                )
        return member

    def observation_space(self, member: Member) -> Any:
        """The agent must have been admitted."""
        return self._spaces[member.module_id][1]["observation_space"]

    def _add(self, agent: Any) -> Member:
        agent_id, module_id = str(agent), self._module(agent)
        if (other := self._agents_by_id.setdefault(agent_id, agent)) != agent:
            raise UsageError(
                f"the agents {shorten(other)} and {shorten(agent)} would both have the agent_id {shorten(agent_id)}; "
                "give them names that differ as text"
            )
        member = self._members[agent] = Member(agent_id, module_id, len(self._members))
        return member

    def _module(self, agent: Any) -> str:
        module_of = self._module_of
        try:
            module_id = module_of[agent] if isinstance(module_of, Mapping) else module_of(agent)
        except KeyError as error:
            raise UsageError(f"module_of has no module for agent {shorten(agent)}; give every agent one") from error
        try:
            return str(names.check_module(module_id))
        except UsageError as error:
            raise UsageError(f"module_of, for agent {shorten(agent)}: {error}") from None
