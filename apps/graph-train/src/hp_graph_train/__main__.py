from hp_graph_train import main

main()
