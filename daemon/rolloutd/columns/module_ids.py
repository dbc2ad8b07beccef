"""The module id under which a policy's or an agent's rows are stored.

A name that cannot be a module id keeps its usable characters and gains a digest. The result depends on the name alone,
so that all processes agree. Stored folders have these ids, so neither rule may change.
"""

import hashlib
import re

from rolloutd.names import MAX_LENGTH

DEFAULT_POLICY = "default_policy"

_UNUSABLE = r"[^A-Za-z0-9_.-]"


def of_policy(policy: str) -> str:
    """For a policy of RLlib's, whether its rows are recorded or imported."""
    stem = re.sub(_UNUSABLE, "_", policy).lstrip("_.-") or "policy"
    return policy if stem == policy and len(policy) <= MAX_LENGTH else _with_digest(stem, policy, 8)


def of_agent(agent: object) -> str:
    """For a PettingZoo agent. A name that ends like a digest gets one too, or it could be another agent's id."""
    name = str(agent)
    stem = re.sub(_UNUSABLE + "+", "_", name).lstrip("_.-") or "agent"
    is_usable = stem == name and len(name) <= MAX_LENGTH and not re.search(r"-[0-9a-f]{12}\Z", name)
    return name if is_usable else _with_digest(stem, name, 12)


def _with_digest(stem: str, name: str, digits: int) -> str:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:digits]
    return f"{stem[: MAX_LENGTH - digits - 1]}-{digest}"
