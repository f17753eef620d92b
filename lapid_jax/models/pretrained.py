def load_pretrained(source):
    raise NotImplementedError
