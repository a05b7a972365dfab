from softbio.cli import main

main()
