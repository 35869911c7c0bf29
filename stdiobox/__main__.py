from stdiobox.cli.main import main

main()
