from hp_post_train import main

main()
