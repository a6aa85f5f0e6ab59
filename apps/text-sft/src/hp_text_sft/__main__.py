from hp_text_sft import main

main()
