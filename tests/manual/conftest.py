#: These start other interpreters, train, or draw maps.
SLOW_PAGES = ("many-machines.md", "own-source.md", "detection.md", "landcover.md")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.startswith("test_examples_run[") and any(p in item.name for p in SLOW_PAGES):
            item.add_marker("slow")
