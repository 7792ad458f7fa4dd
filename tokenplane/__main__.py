from tokenplane.cli.main import main

main()
