"""Completions of a toy language model, a row each, queried with DuckDB.

rolloutd run -- python language_model.py
"""

import duckdb
import numpy as np

import rolloutd

# Token 0 ends a completion, and is not stored. A completion that begins with it is empty.
VOCABULARY = ["<end>", "red", "green", "blue"]
PROMPTS = {"The sky is": "blue", "Grass is": "green", "Une tomate mûre est": "red"}
COMPLETIONS, MAX_TOKENS = 16, 8

# A first row that is empty shows no type, so the ragged columns are declared.
COLUMNS = {
    "tokens": rolloutd.Column("int32", ragged=True),
    "logprobs": rolloutd.Column("float32", ragged=True),
}

QUERY = """
    SELECT prompt, count(*), count(*) FILTER (len(tokens) = 0), avg(rewards), avg(list_sum(logprobs))
    FROM 'rollouts/lm/*.parquet'
    GROUP BY prompt
    ORDER BY prompt
"""


def sample(bigrams, rng):
    """`bigrams[a, b]` is the probability that token b follows token a."""
    tokens, logprobs, last = [], [], 0
    while len(tokens) < MAX_TOKENS and (token := rng.choice(len(VOCABULARY), p=bigrams[last])):
        tokens.append(token)
        logprobs.append(np.log(bigrams[last, token]))
        last = token
    return tokens, np.float32(logprobs)


def generate():
    rng = np.random.default_rng(0)
    bigrams = rng.dirichlet(np.full(len(VOCABULARY), 20.0), len(VOCABULARY))
    with rolloutd.Writer("lm", columns=COLUMNS, metadata={"model": "bigram"}) as writer:
        for prompt, answer in PROMPTS.items():
            group = [sample(bigrams, rng) for _ in range(COMPLETIONS)]
            writer.write(
                {
                    "prompt": [prompt] * COMPLETIONS,
                    "tokens": [tokens for tokens, _ in group],
                    "logprobs": [logprobs for _, logprobs in group],
                    "rewards": [float(VOCABULARY.index(answer) in tokens) for tokens, _ in group],
                }
            )
        writer.publish()


def summarise():
    # Reading Parquet is built into DuckDB, so it has nothing to download.
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=offline) as database:
        for prompt, count, empty, reward, logprob in database.execute(QUERY).fetchall():
            print(f"{prompt}: {count} completions, {empty} empty, reward {reward:.2f}, log-probability {logprob:.2f}")


if __name__ == "__main__":
    generate()
    summarise()
