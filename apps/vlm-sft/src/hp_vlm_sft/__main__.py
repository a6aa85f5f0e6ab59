from hp_vlm_sft import main

main()
