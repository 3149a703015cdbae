import sys

from lilm_lightning.cli.main import main

sys.exit(main())
