from lcattn.cli.main import main

main()
