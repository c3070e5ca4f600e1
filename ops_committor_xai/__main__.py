"""``python -m ops_committor_xai`` is ``committor-xai``."""

from ops_committor_xai.cli.main import main

if __name__ == "__main__":
    main(prog_name="committor-xai")
