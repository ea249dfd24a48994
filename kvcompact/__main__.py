import sys

from kvcompact.cli.main import main

sys.exit(main())
