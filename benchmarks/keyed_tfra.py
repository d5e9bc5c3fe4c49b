"""Times tensorflow-recommenders-addons for keyed_peers.py, in an environment of its own.

It takes the file of the batches, and prints the seconds of a lookup and of two kinds of step. Its
rule is SGD, which is less work than the others' rowwise Adagrad.
"""

import json
import os
import statistics
import sys
import time
from typing import Any

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding


def main(path: str) -> None:
    data = dict(np.load(path))
    grad, (bags, dim) = tf.constant(data["grad"]), data["grad"].shape
    first_values = tf.keras.initializers.RandomUniform(-0.05, 0.05)
    table = dynamic_embedding.get_variable(
        "table", dim=dim, initializer=first_values, init_size=2 * len(data["keys"])
    )
    for keys in np.array_split(data["keys"], 20):
        table.upsert(keys, tf.zeros((len(keys), dim)))
    rows = dynamic_embedding.shadow_ops.ShadowVariable(table, name="rows")
    optimizer = dynamic_embedding.DynamicEmbeddingOptimizer(
        tf.keras.optimizers.legacy.SGD(float(data["lr"]))
    )

    def look_up(keys: Any) -> Any:
        distinct, places = tf.unique(keys)  # or it would lose the gradients of repeats
        found = dynamic_embedding.shadow_ops.embedding_lookup(rows, distinct)
        return tf.sparse.segment_sum(found, places, tf.range(len(keys)) // (len(keys) // bags))

    def step(keys: Any) -> None:
        with tf.GradientTape() as tape:
            output = look_up(keys)
        optimizer.apply_gradients([(tape.gradient(output, rows, grad), rows)])

    def median(call: Any, batches: Any) -> float:
        seconds = []
        for keys in map(tf.constant, batches):
            start = time.perf_counter()
            call(keys)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[1:])

    lookup, train = tf.function(look_up), tf.function(step)
    times = median(lookup, data["known"]), median(train, data["known"]), median(train, data["new"])
    assert int(table.size()) > len(data["keys"]), "its steps have added no keys"
    print(json.dumps(times))


if __name__ == "__main__":
    main(sys.argv[1])
