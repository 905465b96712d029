"""The byte format of messages between the JVM and a Python worker.

A message is a pickle followed by its out-of-band buffers, so arrays are never copied into the pickle. A header holds
the number of these segments and their sizes, and each segment starts at a multiple of ALIGNMENT.
"""

import io
import pickle
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from pyspark.serializers import Serializer, SpecialLengths, read_int

from cfspark.engine.base import Message

ALIGNMENT = 16


def encode_key(message_type: int, partition: int) -> int:
    """Return the 64-bit shuffle key. The JVM filters on its high half and partitions on its low half."""
    return message_type << 32 | partition


def decode_message(frame: Any) -> Message:
    """Deserialise the bytes-like `frame`. Arrays in the payload are views of it."""
    view = memoryview(frame).cast("B")
    (segment_count,) = struct.unpack_from("<q", view)
    offset = 8 + 8 * segment_count
    segments = []
    for size in struct.unpack_from(f"<{segment_count}q", view, 8):
        offset += -offset % ALIGNMENT
        segments.append(view[offset : offset + size])
        offset += size
    return pickle.loads(segments[0], buffers=segments[1:])


class MessageSerializer(Serializer):
    """Writes a key frame and a value frame per message, as Spark's PairwiseRDD expects, and reads value frames."""

    def dump_stream(self, iterator: Iterable[Message], stream: Any) -> None:
        for message in iterator:
            buffers: list[pickle.PickleBuffer] = []
            segments = [memoryview(pickle.dumps(message, 5, buffer_callback=buffers.append))]
            segments += [buffer.raw() for buffer in buffers]
            frame: list[Any] = [struct.pack(f"<{len(segments) + 1}q", len(segments), *map(len, segments))]
            frame_size = len(frame[0])
            for segment in segments:
                padding = bytes(-frame_size % ALIGNMENT)
                frame += [padding, segment]
                frame_size += len(padding) + len(segment)
            stream.write(struct.pack("!iqi", 8, encode_key(message.type, message.partition), frame_size))
            stream.writelines(frame)

    def load_stream(self, stream: io.BufferedIOBase) -> Iterator[Message]:
        while (frame_size := read_int(stream)) != SpecialLengths.END_OF_DATA_SECTION:
            frame = np.empty(frame_size, np.uint8)
            if (read_size := stream.readinto(frame.data)) != frame_size:
                raise EOFError(f"The JVM closed the stream after {read_size} of a message's {frame_size} bytes.")
            yield decode_message(frame)
