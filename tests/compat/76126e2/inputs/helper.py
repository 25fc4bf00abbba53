def every_nth(values, stride):
    return values[::stride]
