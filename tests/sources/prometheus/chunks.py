"""A plain encoder and decoder of XOR chunks, one bit at a time, to hold the real decoder to."""

_WORD = 2**64
_TIME_CODES = (("10", 14), ("110", 17), ("1110", 20))


def _varint(number):
    code = ""
    while number > 127:
        code += f"1{number & 127:07b}"
        number >>= 7
    return f"{code}{number:08b}"


def _time_code(change):
    if not change:
        return "0"
    for prefix, length in _TIME_CODES:
        if -(2 ** (length - 1)) < change <= 2 ** (length - 1):
            return f"{prefix}{change % 2**length:0{length}b}"
    return f"1111{change % _WORD:064b}"


def encode(samples):
    """Each sample is a time and the 64 bits of its value."""
    bits, run, step = f"{len(samples):016b}", None, 0
    for number, (time, value) in enumerate(samples):
        if number == 0:
            bits += _varint(2 * time if time >= 0 else -2 * time - 1) + f"{value:064b}"
            continue
        last_time, last_value = samples[number - 1]
        bits += _varint(time - last_time) if number == 1 else _time_code(time - last_time - step)
        step, change = time - last_time, f"{value ^ last_value:064b}"
        if "1" not in change:
            bits += "0"
        elif run and "1" not in change[: run[0]] + change[run[1] :]:
            bits += "10" + change[run[0] : run[1]]
        else:
            run = min(change.index("1"), 31), change.rindex("1") + 1
            bits += f"11{run[0]:05b}{(run[1] - run[0]) % 64:06b}" + change[run[0] : run[1]]
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8)


def decode(chunk):
    """Raises ValueError where the chunk is not whole."""
    bits, at = "".join(f"{byte:08b}" for byte in chunk), 0

    def read(length):
        nonlocal at
        at += length
        if at > len(bits):
            raise ValueError("cut")
        return int(bits[at - length : at], 2)

    def read_varint():
        number = 0
        for shift in range(0, 70, 7):
            goes_on, number = read(1), number | read(7) << shift
            if not goes_on:
                return number % _WORD
        raise ValueError("endless")

    def read_time_code():
        ones = 0
        while ones < 4 and read(1):
            ones += 1
        length = (0, 14, 17, 20, 64)[ones]
        change = read(length) if length else 0
        return change - 2**length if change > 2**length // 2 else change

    samples, leading, length = [], 0, 64
    for number in range(read(16)):
        if number == 0:
            zigzag = read_varint()
            time, value = (zigzag >> 1) ^ -(zigzag & 1), read(64)
        else:
            if number == 1:
                step = read_varint()
            else:
                step += read_time_code()
            time += step
            if read(1):
                if read(1):
                    leading, length = read(5), read(6) or 64
                if leading + length > 64:
                    raise ValueError("too wide")
                value ^= read(length) << (64 - leading - length)
        samples.append(((time + _WORD // 2) % _WORD - _WORD // 2, value))
    return samples
