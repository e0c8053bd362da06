from simid_jax.cli.main import main

main()
