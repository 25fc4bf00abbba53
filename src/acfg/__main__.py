from acfg.cli import main

main()
