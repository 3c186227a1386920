import sys

from canonjax.cli import main

sys.exit(main())
