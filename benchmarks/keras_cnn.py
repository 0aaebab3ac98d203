"""The baseline: the paper's CNN in Keras, in a separate process. Prints samples/s as JSON."""

import json
import statistics
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def build_network():
    def compute_features(parts):
        csi = tf.complex(parts[..., 0], parts[..., 1])
        impulse = tf.signal.ifft(csi)
        polar = tf.abs(csi), tf.math.angle(csi), tf.math.real(impulse), tf.math.imag(impulse)
        return tf.concat([parts, tf.stack(polar, -1)], -1)[..., None]

    def add_convolution(inputs, kernel, stride=1, dropout=False, l2=0.0):
        x = layers.Concatenate()(inputs) if len(inputs) > 1 else inputs[0]
        penalty = keras.regularizers.L2(l2) if l2 else None
        x = layers.Conv3D(8, kernel, (1, stride, 1), "same", kernel_regularizer=penalty)(x)
        x = layers.LeakyReLU(0.3)(x)
        return layers.Dropout(0.25)(x) if dropout else x

    csi = keras.Input((64, 100, 2))
    x = layers.Lambda(compute_features)(csi)
    for block in range(3):
        x = add_convolution([x], (1, 23, 1 if block else 6), 5, dropout=True, l2=0.01 * bool(block))
        x = add_convolution([x, add_convolution([x], (1, 23, 1))], (1, 1, 6))
    outputs = [x]
    for layer in range(5):
        outputs.insert(0, add_convolution(outputs, (8, 1, 1), dropout=True, l2=0.01 * (layer == 1)))
    x = layers.Flatten()(outputs[0])
    x = layers.Dense(32, "relu")(layers.Dense(64, "relu")(x))
    model = keras.Model(csi, layers.Dense(2)(x))
    assert model.count_params() == 217_378
    return model


def measure_median_s(function, repeat_count):
    durations_s = []
    for _ in range(repeat_count + 1):
        started_s = time.perf_counter()
        function()
        durations_s.append(time.perf_counter() - started_s)
    return statistics.median(durations_s[1:])


if __name__ == "__main__":
    model, rng = build_network(), np.random.default_rng(0)
    csi, labels = rng.standard_normal((128, 64, 100, 2), "f4"), rng.random((128, 2), "f4")
    if sys.argv[1] == "train":
        model.compile("adam", "mse")
        rates = {"train": len(csi) / measure_median_s(lambda: model.train_on_batch(csi, labels), 2)}
    else:
        compiled = tf.function(model)
        rates = {
            "single": 1 / measure_median_s(lambda: compiled(csi[:1]).numpy(), 300),
            "batch": 128 / measure_median_s(lambda: compiled(csi).numpy(), 20),
        }
    print(json.dumps(rates))
