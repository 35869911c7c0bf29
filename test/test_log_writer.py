import os

import pytest

from stdiobox.log_writer import QUEUE_BYTES, LogWriter


@pytest.mark.parametrize("width", [100, 10_000])
@pytest.mark.parametrize("blocking", [True, False])
def test_lines_that_nobody_reads_are_dropped_whole_and_counted(width, blocking):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, blocking)
    writer, total = LogWriter(write_end, lambda count: b"dropped %d\n" % count), 2 * QUEUE_BYTES // width
    for number in range(total):
        writer.write(b"%0*d\n" % (width, number))
    writer.write(b"error\n", important=True)
    numbers, dropped, errors = [], 0, 0
    with open(read_end, "rb") as reader, open(write_end, "wb"):
        while len(numbers) + dropped < total or not errors:
            line = reader.readline()
            if line.startswith(b"dropped"):
                dropped += int(line.split()[1])
            elif line == b"error\n":
                errors += 1
            else:
                assert len(line) == width + 1
                numbers.append(int(line))
    assert 0 < dropped == writer.dropped == total - len(numbers) and numbers == sorted(set(numbers))
