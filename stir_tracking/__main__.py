import sys

from stir_tracking.cli.main import main

sys.exit(main())
