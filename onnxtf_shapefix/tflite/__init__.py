"""Read, edit and write the flatbuffer of a .tflite file."""
