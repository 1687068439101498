echo "The disk is 40% full, in ${PWD##*/}."
