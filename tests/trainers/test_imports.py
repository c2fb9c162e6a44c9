"""The trainers' libraries take seconds to import, and most users have none of them."""

LIBRARIES = ("accelerate", "lightning", "pytorch_lightning", "torchtitan", "transformers", "trl")


def test_gradcoord_torch_imports_no_trainer(python):
    source = """
        import sys
        import gradcoord.torch
        print("found:", sorted(set(sys.argv[1:]) & set(sys.modules)))
    """
    process = python(source, *LIBRARIES)
    assert process.wait() == 0 and "found: []" in process.stdout, process
