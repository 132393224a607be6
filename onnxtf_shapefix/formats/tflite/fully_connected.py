"""The static writer's import of this pass, until it calls `convert_with_weights`."""

from ...tflite.fully_connected import use_fully_connected as use_fully_connected
