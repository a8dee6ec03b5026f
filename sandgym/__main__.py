from sandgym.cli.main import main

main()
